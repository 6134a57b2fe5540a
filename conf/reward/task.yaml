# The verdict of the task's grader.
name: task
partial_credit: false    # true rewards nearly right replies, such as by Sudoku's share of right cells
