channels: [conda-forge]
dependencies: [python=3.11, {pip: [./local]}]
variables: {WHO: zoë}
