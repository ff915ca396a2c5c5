from megattn.hardware.versions import PACKAGES, Finding, Versions, findings, installed
