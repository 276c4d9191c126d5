# A Hugging Face model, with its weights and tokenizer. Needs `model.path`.
{}
