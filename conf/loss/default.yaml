# Score entropy and the next-token loss, weighted as `objective` says. A plugin can add others.
name: default
