"""Full-size runs on a simulated GPU: their counts, and whether those are as they should be."""
