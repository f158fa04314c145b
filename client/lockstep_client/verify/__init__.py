"""`lockstep verify`: does a server give the same answers alone and under load?"""
