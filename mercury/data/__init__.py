"""From a user's files to rows of tokens.

The modules, in the order in which data passes through them:

    files, hub       find the files, and open them as text
    formats, tables  parse a file into records (a JSON object, a line of a table, a plain document)
    rows             read a record's fields, and name the file and the line in an error
    records          interpret a record as an example or a prompt, with the help of `columns`,
                     `turns` and `choices`; `first_release` does so for a run of that release
    examples         the shapes of an example: a text, a chat or token ids
    omissions        keep account of what is not used
    source           split a run's examples into training and validation
    packing          tokenise examples into documents, and pack those into rows of `max_length`
    chat_documents   tokenise a chat
    tokenising       do that tokenising on several cores
    corpus           cache the packed rows in a memory-mapped table
    batches          draw a step's rows from it

`word_problems`, `countdown` and `sudoku` generate data, with what they share in `problems`.
"""
