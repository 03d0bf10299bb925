"""From a user id to a list: who gets which scorer, reasons and results."""
