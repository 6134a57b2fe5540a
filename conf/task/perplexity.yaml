name: perplexity
path: null               # any file that training reads; null fetches the test set of WikiText-2
separator: null          # as data.separator
window: 1024             # tokens, or the model's context if that is less
text_column: null        # that holds the text, if not `text`
join: false              # true reads all the documents as one text
draws: 1                 # of noise for each window; more steady the bound
