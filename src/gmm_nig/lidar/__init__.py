"""LiDAR segmentation from files to a report. Readers and projection need no extra."""
