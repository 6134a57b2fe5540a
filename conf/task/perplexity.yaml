name: perplexity
path: null               # any file that training reads; null fetches the test set of WikiText-2
separator: null          # what separates the documents of a text file, as for data.separator
window: 1024             # the most tokens that are read at once, if the model's context allows
text_column: null        # the column of the texts, if it is not `text`
join: false              # true reads all the documents as one text
end_each_row: false      # true follows SEDD: every row gets an end token, and all are read end to end
detokenise: null         # wikitext or ptb undoes the spaces that those corpora put around punctuation
monte_carlo_error: 0.01  # noise is drawn until the bound moves by about this much between seeds
draws: null              # a fixed count of draws for each window, in place of that
encoding: null           # of the task's files, such as gb18030; null is UTF-8 or UTF-16
