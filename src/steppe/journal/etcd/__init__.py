"""A journal that several servers share, in etcd."""
