# The verdict of the task's grader.
name: task
partial_credit: true     # where the task has it, such as Sudoku's share of right cells
