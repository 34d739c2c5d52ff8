# Takes the place of adapt/defaults.yaml if there is a teacher.
optimizer: { name: adam, lr: 1e-2 }
