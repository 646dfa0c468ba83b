"""What each platform can run on the device and inside `compute_on`."""
