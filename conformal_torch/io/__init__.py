"""Users' files: tables, which column holds what, the writers of answers, and the calibration file."""
