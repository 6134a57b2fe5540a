"""Everything between text and token ids: tokenizers, chats, JSON grammars and fill-in markers."""
