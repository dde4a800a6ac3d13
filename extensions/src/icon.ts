import { LabIcon } from "@jupyterlab/ui-components";

export const graphIcon = new LabIcon({
  name: "autodiff-workbench:graph",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <g class="jp-icon3 jp-icon-selectable" fill="#616161">
      <circle cx="5" cy="5" r="3"/><circle cx="19" cy="5" r="3"/><circle cx="12" cy="18" r="4"/>
      <path d="M4.1 5.5l7 13 1.8-1-7-13zM18.1 4.5l-7 13 1.8 1 7-13z"/>
    </g>
  </svg>`,
});
