"""Build an update's corpus from its log and, for the days that the log lacks, the champion's snapshot.

Start at `reading`.
"""
