"""Tasks: each turns a setting into a result."""

# By name: the class, which is imported only when used, and a line for --help.
TASKS = {
    "motif": ("gamrl_ray.tasks.motif.task:MotifTask", "binary strings that contain a motif"),
    "data": ("gamrl_ray.tasks.data:DataTask", "your own sequences and features"),
    "table": ("gamrl_ray.tasks.table:TableTask", "sequences in proportion to a column of rewards"),
    "lm": ("gamrl_ray.tasks.lm.task:LmTask", "a pretrained language model, steered by features"),
    "bleu": ("gamrl_ray.tasks.bleu.task:BleuTask", "translation, fine-tuned for BLEU or to a GAM"),
    "mdp": ("gamrl_ray.tasks.mdp.task:MdpTask", "average reward in a finite MDP"),
}
