"""What is done to each record: fields, template, transform and tokenization."""
