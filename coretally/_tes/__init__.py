"""What may be published of a GA4GH TES task, and files of tasks. Producers and `import` share this."""
