"""One reader for each annotation format. All of them return `Annotations`."""
