"""What runs on the host while a program waits: crossings, jobs, queues and Python bodies."""
