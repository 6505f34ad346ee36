"""Box operations, devices, atomic file writes, Hub downloads, thread limits and timing."""
