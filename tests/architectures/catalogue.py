"""Every architecture, as "library-name"."""

from architectures import (
    from_geometric,
    from_peft,
    from_timm,
    from_torch,
    from_torchvision,
    from_transformers,
)

LIBRARIES = from_torch, from_transformers, from_peft, from_timm, from_torchvision, from_geometric

ARCHITECTURES = {
    f"{library.__name__.partition('from_')[2]}-{name}": architecture
    for library in LIBRARIES
    for name, architecture in library.ARCHITECTURES.items()
}
