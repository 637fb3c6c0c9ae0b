"""FLOPs, and the peak that turns them into MFU."""
