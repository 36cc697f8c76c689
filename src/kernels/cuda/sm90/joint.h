/* Hopper's kernels for joint attention (kernels/joint_attention.h). */
#ifndef LT_KERNELS_CUDA_SM90_JOINT_H
#define LT_KERNELS_CUDA_SM90_JOINT_H

#include "kernels/joint_attention.h"

/* The back end's entry. */
bool lt_hopper_attend_joint(lt_exec exec, const lt_attend_joint_args *args);

/* Attends for the call's last sequences, as far as they are prompts that gain by sharing their rows. Returns
 * how many sequences it has left. The call suits lt_with_joint_formats. */
int lt_attend_joint_prompts(lt_exec exec, const lt_attend_joint_args &args);

#endif
