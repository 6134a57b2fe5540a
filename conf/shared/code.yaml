# The options of every task that runs generated code.
timeout: null            # seconds for a program; null is 10, or 30 for mbpp and 6 for each test of lcb
memory: 2GiB             # the limit for each process of a program
allow_unsandboxed: false # true runs programs with your own rights where bubblewrap does not work
