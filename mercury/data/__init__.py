"""From a user's files to rows of tokens.

The modules, in the order in which data passes through them:

    files, hub   find the files, and open them as text
    formats      parse a file into records: JSON objects, plain documents or rows of Parquet
    tables       do the same for CSV and TSV
    rows         read a record's fields, and name the file and the line in an error
    examples     interpret a record as a text, a chat or token ids
    turns        read a chat's messages and tools
    omissions    keep account of what is not used
    source       split a run's examples into training and validation
    packing      tokenise examples into documents, and pack those into rows of `max_length` tokens
    chat_documents  tokenise a chat
    tokenising   do that tokenising on several cores
    corpus       cache the packed rows in a memory-mapped table
"""
