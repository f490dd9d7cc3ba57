"""What a worker process does for a task: training, a dry run or a trial."""
