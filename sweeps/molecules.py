"""Features and a canonical form for SMILES. Needs `pip install rdkit`; see docs/own-problems.md."""

from rdkit import Chem, RDLogger

RDLogger.DisableLog("rdApp.*")


def canonical(smiles: str) -> str | None:
    """One spelling for each molecule, and None for what is no molecule."""
    molecule = Chem.MolFromSmiles(smiles) if smiles else None
    return None if molecule is None else str(Chem.MolToSmiles(molecule))


def is_valid(smiles: str) -> bool:
    return canonical(smiles) is not None
