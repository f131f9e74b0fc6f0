# Two pools of two nodes. This example needs only each Node's name and labels.
apiVersion: v1
kind: Node
metadata:
  name: shop-1
  labels:
    nearside/pool: shop
---
apiVersion: v1
kind: Node
metadata:
  name: shop-2
  labels:
    nearside/pool: shop
---
apiVersion: v1
kind: Node
metadata:
  name: plant-1
  labels:
    nearside/pool: plant
---
apiVersion: v1
kind: Node
metadata:
  name: plant-2
  labels:
    nearside/pool: plant
