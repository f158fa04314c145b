"""The router: APIs, tokenizer, scheduler and page pool. It never holds a tensor."""
