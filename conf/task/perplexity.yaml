name: perplexity
path: null               # any file that training reads; null fetches the test set of WikiText-2
separator: null          # what separates the documents of a text file, as for data.separator
window: 1024             # the most tokens that are read at once, if the model's context allows
text_column: null        # the column of the texts, if it is not `text`
join: false              # true reads all the documents as one text
draws: 1                 # how many draws of noise each window gets; more make the bound steadier
