"""The transports that come with aiocoll. `aiocoll.contract` says what a transport is."""
