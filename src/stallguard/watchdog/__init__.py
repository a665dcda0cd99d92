"""The separate process that watches one rank: its loop, capture, delivery and abort."""
