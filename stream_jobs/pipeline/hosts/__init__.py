"""Which machine a message comes from, whatever name it gives."""
