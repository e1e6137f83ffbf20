"""Readers that convert log files and RL datasets to episodes.

`segmentation.py` has the pipeline, and `formats.READERS` has the reader of each file format.
In shapes, N is the row count of a log and B that of a block.
"""
