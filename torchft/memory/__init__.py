"""The planner: what a run will hold in memory, and the layout that suits the device."""
