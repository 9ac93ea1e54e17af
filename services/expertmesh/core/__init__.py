"""What every part shares: specs, configuration, messages, protocols and errors."""
