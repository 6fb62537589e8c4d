"""Every lasting change that treetensor makes to torch or optree."""
