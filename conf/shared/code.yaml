# What the tasks that run generated code share.
timeout: null            # seconds for a test (10; 6 for lcb, 30 for mbpp)
memory: 2GiB             # for each process
allow_unsandboxed: false # where bubblewrap does not work, true runs the code with your own rights
