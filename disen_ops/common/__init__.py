"""What every layer may use: errors, files, the machine and dtypes."""
