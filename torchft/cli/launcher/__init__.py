"""What `torchft launch` is made of: torchrun's agent and rendezvous, with our rules for ending a job."""
