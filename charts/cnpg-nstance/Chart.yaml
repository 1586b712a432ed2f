apiVersion: v2
name: cnpg-nstance
description: A CloudNativePG plugin that gives every PostgreSQL instance its own Nstance VM
type: application
version: 0.1.0
appVersion: 0.1.0
