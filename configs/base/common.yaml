# What the configs of the real graphs share.
partition: {parts: 4}
