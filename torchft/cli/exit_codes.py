"""What `torchft` and run_train.sh exit with."""

FINISHED = 0
CRASHED = 1
MISTAKE = 2
STOPPED = 75  # EX_TEMPFAIL: the same command resumes the run
INTERRUPTED = 130  # Ctrl-C, in a command that has nothing to resume
