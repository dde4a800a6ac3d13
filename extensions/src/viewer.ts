// A saved trace as a document. The server turns it into the standalone page, with no kernel.
import { PathExt, URLExt } from "@jupyterlab/coreutils";
import { ABCWidgetFactory, DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { ServerConnection } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";

import { Places } from "./places";
import { isPlace } from "./records";

const THEMED = ["--jp-content-font-color1", "--jp-layout-color0", "--jp-layout-color1"];

export class TraceView extends Widget {
  private readonly frame = document.createElement("iframe");
  private readonly themeWatcher = new MutationObserver(() => this.sendTheme());
  private latest = 0;

  constructor(
    private readonly context: DocumentRegistry.Context,
    private readonly server: ServerConnection.ISettings,
    private readonly places: Places,
  ) {
    super();
    this.addClass("workbench-viewer");
    // With no origin, a page made from a stranger's file cannot reach the server or a kernel.
    this.frame.sandbox.add("allow-scripts");
    this.frame.title = "Findings and panels";
    this.frame.onload = () => this.sendTheme();
    void context.ready.then(() => {
      context.model.contentChanged.connect(() => void this.open(), this);
      return this.open();
    });
  }

  protected onAfterAttach(): void {
    window.addEventListener("message", this.hear);
    this.themeWatcher.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  }

  protected onBeforeDetach(): void {
    window.removeEventListener("message", this.hear);
    this.themeWatcher.disconnect();
  }

  private sendTheme(): void {
    const style = getComputedStyle(document.body);
    const theme = Object.fromEntries(THEMED.map((name) => [name, style.getPropertyValue(name)]));
    theme["color-scheme"] = document.body.dataset.jpThemeLight === "false" ? "dark" : "light";
    this.frame.contentWindow?.postMessage({ theme }, "*");
  }

  private readonly hear = ({ source, data }: MessageEvent<unknown>): void => {
    if (source === this.frame.contentWindow && isPlace(data)) {
      void this.places.goTo(data, { notebook: null, folder: PathExt.dirname(this.context.path) });
    }
  };

  private async open(): Promise<void> {
    const own = ++this.latest;
    this.say("Opening the trace.");
    try {
      const page = await this.page();
      if (own !== this.latest) return;
      this.frame.srcdoc = page;
      this.node.replaceChildren(this.frame);
    } catch (error) {
      if (own === this.latest) this.say((error as Error).message);
    }
  }

  private async page(): Promise<string> {
    const url = URLExt.join(this.server.baseUrl, "workbench", "page");
    const body = JSON.stringify({ trace: this.context.model.toString() });
    const reply = await ServerConnection.makeRequest(url, { method: "POST", body }, this.server);
    if ([404, 405].includes(reply.status)) {
      throw new Error("The workbench's server extension is not running. Restart Jupyter.");
    }
    if (!reply.ok) throw new Error(((await reply.json()) as { message: string }).message);
    return reply.text();
  }

  private say(text: string): void {
    const line = document.createElement("p");
    line.role = "status";
    line.textContent = text;
    this.node.replaceChildren(line);
  }
}

export class TraceViewFactory extends ABCWidgetFactory<DocumentWidget<TraceView>> {
  constructor(
    private readonly server: ServerConnection.ISettings,
    private readonly places: Places,
  ) {
    const fileTypes = ["wbtrace"];
    const name = "Autograd Trace";
    super({ name, modelName: "base64", fileTypes, defaultFor: fileTypes, readOnly: true });
  }

  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<TraceView> {
    const content = new TraceView(context, this.server, this.places);
    return new DocumentWidget({ content, context });
  }
}
