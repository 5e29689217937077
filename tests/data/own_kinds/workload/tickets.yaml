_target_: tickets.Tickets
long_share: 0.25
requests_per_user: 8
warmups_per_user: 1
