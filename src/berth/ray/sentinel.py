"""An actor that stands for the driver. Its process imports this module, so keep that cheap."""

import asyncio


class DriverSentinel:
    """An actor that Ray kills when the driver dies. The gateway then deletes the application."""

    async def wait_forever(self) -> None:
        await asyncio.Event().wait()
