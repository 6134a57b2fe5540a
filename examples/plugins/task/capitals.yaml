defaults: [/shared/questions@_here_, _self_]
name: capitals
path: null
