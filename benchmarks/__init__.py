"""Speed, each time beside a baseline that is timed in the same run."""
