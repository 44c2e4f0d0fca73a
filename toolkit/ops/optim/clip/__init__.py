"""The two halves of gradient clipping. The norm stays on the device, so a captured graph can hold both."""
