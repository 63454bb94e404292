"""Fine-tunes a language model to predict the next token of answers, or of plain text."""
