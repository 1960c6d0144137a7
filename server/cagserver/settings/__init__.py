"""What was configured."""

from cagserver.settings.loading import CONFIG_NAME, inherited_environment, load_settings
from cagserver.settings.schema import (
    DEFAULT_TENANT,
    WHO_IS_LET_IN,
    AttentionChoice,
    EngineChoice,
    GroundingChoice,
    Mode,
    ModeChoice,
    SemanticChoice,
    Settings,
    SignInSettings,
    TenantOptions,
    TenantSettings,
)
from cagserver.settings.values import revealed

__all__ = [
    "CONFIG_NAME",
    "DEFAULT_TENANT",
    "WHO_IS_LET_IN",
    "AttentionChoice",
    "EngineChoice",
    "GroundingChoice",
    "Mode",
    "ModeChoice",
    "SemanticChoice",
    "Settings",
    "SignInSettings",
    "TenantOptions",
    "TenantSettings",
    "inherited_environment",
    "load_settings",
    "revealed",
]
