"""The registry of API front ends. To add an API, subclass `GatewayFrontend` and list it here."""

from berth.gateway.frontends.base import GatewayFrontend
from berth.gateway.frontends.kserve.frontend import KServeFrontend
from berth.gateway.frontends.lemonade import LemonadeFrontend
from berth.gateway.frontends.openai.frontend import OpenAIFrontend
from berth.gateway.frontends.status import StatusFrontend

# Routes are matched in this order. The first front end also answers for unknown paths.
FRONTENDS: tuple[type[GatewayFrontend], ...] = (
    OpenAIFrontend,
    KServeFrontend,
    LemonadeFrontend,
    StatusFrontend,
)
